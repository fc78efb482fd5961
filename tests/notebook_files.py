"""Small parameterised notebooks for the tests of grids."""

import nbformat


def write_notebook(path, parameters, *cells, imports=""):
    """A cell of imports, the tagged parameters cell, then `cells`."""
    code = [nbformat.v4.new_code_cell(source) for source in (imports, parameters, *cells)]
    code[1].metadata.tags = ["parameters"]
    kernel = {"name": "python3", "display_name": "python3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel}), path)
    return path
