"""The output formats that all commands share: tables, charts and a self-contained HTML page."""
