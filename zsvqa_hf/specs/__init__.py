"""Every option, declared once as a field of a typed spec.

A spec's fields are the keywords of its function and the flags of its command, and carry their help and their bounds.
The command line imports these modules, so they import nothing heavy.
"""
