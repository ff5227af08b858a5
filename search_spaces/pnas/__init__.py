"""The PNAS space (Liu et al., ECCV 2018)."""
