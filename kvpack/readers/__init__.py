"""A reader for each file format. All but those of text, Markdown and PDF write through writer.py."""
