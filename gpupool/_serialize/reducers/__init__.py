"""How each kind of value pickles, where its own way fails, is wrong or is slow. `pickler.py` chooses among them."""
