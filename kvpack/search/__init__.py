"""Find the parts that answer a question. `ranking` has the steps. A search by words needs no torch."""
