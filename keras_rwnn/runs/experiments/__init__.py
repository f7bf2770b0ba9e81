"""The tables and the figure of Essa and Xie 2021."""
