"""Decoding on the device, one file for each method. It knows models only through `interfaces`."""
