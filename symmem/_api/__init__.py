"""The public functions and classes, which ``symmem`` and ``symmem.ops`` export."""
