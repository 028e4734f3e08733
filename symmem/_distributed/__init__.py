"""The "symmem" backend of torch.distributed. Importing this package registers it."""
