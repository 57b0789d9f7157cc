#!/usr/bin/env bash
# Prints the path of an interpreter for the Python version $1, such as 3.14.
version=$1

# A pyenv shim exists even when its version is not selected, so each candidate is run to check it.
for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
    "$(uv python find --system "$version" 2>/dev/null)"; do
    "$candidate" -c "import sys; print(sys.executable)" 2>/dev/null && exit
done

cat >&2 <<END
Python $version is required, and no python$version was found. Install it with one of:
  uv python install $version
  pyenv install $version
  the installer at https://www.python.org/downloads/
END
exit 1
