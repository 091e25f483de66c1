"""Making, converting, indexing and rearranging tensors."""
