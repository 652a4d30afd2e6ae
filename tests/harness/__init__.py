"""How the client tests, the deployment checks and the benchmarks start servers and processes.

It needs only the standard library. The scripts that run those three put tests/ on PYTHONPATH.
"""
