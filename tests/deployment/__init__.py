"""The checks behind scripts/check-deploy, which installs the tools and puts them on PATH."""
