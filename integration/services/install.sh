# shellcheck shell=bash
# Finds programs on PATH, or installs them into a cache folder.

# Outside the home folder, because PostgreSQL runs as another user when root starts it.
home=${ONCEWARD_SERVICES_HOME:-${TMPDIR:-/tmp}/onceward-$(id -u)}
mkdir -p "$home"
chmod 755 "$home"

fail() {
  echo "error: $*" >&2
  exit 1
}

# provide PACKAGE PROGRAM...: puts the programs on PATH, from conda-forge unless all are there.
provide() {
  local package=$1 prefix=$home/programs/${1%%[=<>]*} program missing=
  shift
  for program in "$@"; do
    "$program" --version >/dev/null 2>&1 </dev/null || missing=$program
  done
  [ -n "$missing" ] || return 0
  install_package "$package" "$prefix"
}

# install_package PACKAGE PREFIX: installs once, then puts the package's programs on PATH.
install_package() {
  if [ ! -e "$2/.installed" ]; then
    command -v micromamba >/dev/null ||
      fail "installing $1 needs micromamba: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    echo "installing $1" >&2
    rm -rf "$2"
    (umask 022 && micromamba create -q -y -p "$2" --override-channels -c conda-forge "$1" >&2)
    touch "$2/.installed"
  fi
  PATH=$2/bin:$PATH
}

# install_jars POM FOLDER: fetches the jars that a pom lists, once.
install_jars() {
  [ ! -e "$2/.installed" ] || return 0
  command -v mvn >/dev/null ||
    fail "fetching the jars in $1 needs Maven and Java 17: https://maven.apache.org/install.html"
  echo "installing the jars in $(basename "$1")" >&2
  mkdir -p "$2"
  cp "$1" "$2/pom.xml"
  mvn -q -B -f "$2/pom.xml" dependency:copy-dependencies -DoutputDirectory="$2/lib" >&2
  touch "$2/.installed"
}
