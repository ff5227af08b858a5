"""Pretrained backbones: captured from timm once, and then stored and run without it."""
