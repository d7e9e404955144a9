"""The product in which a thread block owns a CTA tile, which spans many blocks."""
