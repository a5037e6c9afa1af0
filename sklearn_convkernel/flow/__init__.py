"""Kernel regression by gradient flow, boosted over batches of rows."""
