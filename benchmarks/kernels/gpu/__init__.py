"""`make gpu`: builds in place, proves both GPU back ends, times them, and writes one results file."""
