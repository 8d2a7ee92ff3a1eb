"""PDF: from glyphs to words, from words to lines and tables, and from pages to a document."""
