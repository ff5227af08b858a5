"""Search spaces, their cells, and the cells' graphs, costs and networks.

Only building or tracing a network imports torch.
"""

from search_spaces.config import ConfigSpace, Point
from search_spaces.dimensions import Choice, Normal, Number
from search_spaces.models.space import ModelCell, ModelSpace, model_graph
from search_spaces.nb101 import NB101Cell, NB101Space
from search_spaces.nb201.cell import NB201Cell, NB201Space
from search_spaces.networks.factory import build_network, network_cost, parse_cell
from search_spaces.networks.layers import Cost
from search_spaces.pnas.cell import PNASNET5, PNASCell, PNASSpace
from search_spaces.pool import Pool
from search_spaces.space import Cell, Space

__all__ = [
    "PNASNET5",
    "Cell",
    "Choice",
    "ConfigSpace",
    "Cost",
    "ModelCell",
    "ModelSpace",
    "NB101Cell",
    "NB101Space",
    "NB201Cell",
    "NB201Space",
    "Normal",
    "Number",
    "PNASCell",
    "PNASSpace",
    "Point",
    "Pool",
    "Space",
    "build_network",
    "model_graph",
    "network_cost",
    "parse_cell",
]
