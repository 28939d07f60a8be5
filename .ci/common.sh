# What .ci/run and .ci/platforms share. Both set $work to a folder of their own first.

stage() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

install_packages() {
    local states
    states=$(dpkg-query --show --showformat '${Status}\n' "$@" 2>&1) || true
    grep -qv "ok installed$" <<<"$states" || return 0
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" -o DPkg::Lock::Timeout=600 install --no-install-recommends "$@" >/dev/null
}

# For downloads.
retry() { "$@" || { sleep 5 && "$@"; } || { sleep 30 && "$@"; }; }

declare -A started

# Runs a command in the background, and keeps what it prints for `finish`.
start() { # NAME COMMAND...
    ("${@:2}") >"$work/$1.log" 2>&1 </dev/null &
    started[$1]=$!
}

finish() { # NAME [TITLE]
    local status=0
    wait "${started[$1]}" || status=$?
    [ $# = 1 ] || stage "$2"
    cat "$work/$1.log"
    [ $status = 0 ] || echo "The job '$1' failed with status $status."
    return $status
}
