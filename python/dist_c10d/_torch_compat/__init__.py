"""Every use of a private part of torch, and nothing else.

Each module says which versions need it. Its test in test/torch_compat fails once torch does not.
"""
