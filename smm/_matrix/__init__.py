"""`BlockMatrix` and its products, as users call them."""
