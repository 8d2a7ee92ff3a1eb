"""Keep packs on disk up to date with their documents.

files.py and folders.py have the commands. Both use an Update to decide what each document needs, and give those that
need a fit to a Worker, in this process or on a Ray cluster. Only the worker needs torch.

A Shelf uses an Update too, but saves only text. A Packer then fits its parts one by one, in a Fitter's process.
"""
