"""What lora_fx knows of other libraries: a file or a folder for each.

They answer the hooks of the folders above, and import their library only once it is in use.
"""
