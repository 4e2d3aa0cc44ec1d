# What tools/install, tools/bundle and tools/package share.
# shellcheck shell=bash

# shellcheck disable=SC2034 # For the scripts that read this file.
conda_build=${XDG_CACHE_HOME:-$HOME/.cache}/xrcm/conda/build

fail() {
  echo "tools/${0##*/}: $*" >&2
  exit 1
}

# Whether an absolute path is, or can be made, a directory to write in. It makes nothing.
can_write() {
  local path=$1
  until [[ -e $path || -L $path ]]; do path=$(dirname "$path"); done
  [[ -d $path && -w $path ]]
}
