class PtxError(Exception):
    """The text is unknown PTX, or a thread did what the manual leaves undefined."""
