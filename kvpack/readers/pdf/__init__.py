"""PDF: from glyphs to words (content.py), to a page (pages.py), to columns and tables, and to a document (reader.py).

pdfplumber 0.11 and anydoc 0.2 are not used: both can read two columns of prose straight across, line by line.
"""
