"""Users' files as documents. reading.py picks a reader, and most readers write Markdown through writer.py.

All-in-one converters read wrongly without a word: anydoc 0.2 showed hidden text, and read 10³ as 103 and 5 µg as 5 mg.
Of 32 small Word and HTML files with known traps, pandoc read 14 correctly and docling 17.
"""
