"""The canonical form of NAS-Bench-101 cells."""

from search_spaces import NB101Space


def test_node_order_and_dead_nodes_do_not_change_the_cell():
    cell_strings = [
        "0110/0001/0001/0000:input,maxpool3x3,conv1x1-bn-relu,output",
        "0110/0001/0001/0000:input,conv1x1-bn-relu,maxpool3x3,output",
        "01110/00001/00000/00001/00000:input,maxpool3x3,conv3x3-bn-relu,conv1x1-bn-relu,output",
    ]
    assert len({NB101Space().parse(cell_string) for cell_string in cell_strings}) == 1
