"""`poebridge generate --input FILE --output FILE`."""
