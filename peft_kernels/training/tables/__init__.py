"""Files of examples, as people save them, read as rows of text; and predictions written as rows."""

from peft_kernels.training.tables.formats import open_table
from peft_kernels.training.tables.output import writing
from peft_kernels.training.tables.table import Cell, DataError, Row, Table

__all__ = ["Cell", "DataError", "Row", "Table", "open_table", "writing"]
