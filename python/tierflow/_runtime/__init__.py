"""The C++ runtime as Python sees it: sessions, records, ranks and saved activations."""
