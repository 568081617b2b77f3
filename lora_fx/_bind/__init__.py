"""The engine as a module, for code that wants an `nn.Module`."""
