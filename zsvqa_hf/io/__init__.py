"""Input and output for all other layers: files, records, tables, ids, hashes and images."""
