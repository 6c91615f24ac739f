#!/usr/bin/env bash
# Installs what `make test-deploy` needs and this machine lacks: Debian packages with apt-get,
# and conda-forge programs with micromamba, into .cache/tools.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=$PWD/.cache/tools
PATH=$tools/bin:$PATH:/usr/sbin

# Each entry is program:package.
debian=(buildah:buildah mmdebstrap:mmdebstrap promtool:prometheus prometheus:prometheus
    chromium:chromium)
conda=(helm:kubernetes-helm=4 kube-apiserver:kubernetes-server=1.34 etcd:etcd=3
    docker-compose:docker-compose=5)

missing() {
    for entry in "$@"; do
        command -v "${entry%%:*}" >/dev/null || echo "${entry#*:}"
    done | sort -u | xargs
}

give_up() {
    echo "deploy_tools.sh: $*" >&2
    exit 1
}

packages=$(missing "${debian[@]}")
if [[ $packages ]]; then
    command -v apt-get >/dev/null && ((EUID == 0)) ||
        give_up "these are missing, and installing them takes root and apt-get: $packages"
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $packages >/dev/null ||
        give_up "apt-get could not install: $packages"
fi

from_conda() {
    local prefix=$1 action=create
    shift
    command -v micromamba >/dev/null ||
        give_up "put micromamba on PATH, or install these conda-forge packages in $prefix: $*"
    [[ -d $prefix/conda-meta ]] && action=install
    micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@" ||
        give_up "micromamba could not install: $*"
}

packages=$(missing "${conda[@]}")
# shellcheck disable=SC2086
[[ -z $packages ]] || from_conda "$tools" $packages

# The Python of vLLM's ROCm image, for its stand-in. Apart, so that it is on no PATH.
python=3.14
[[ -x .cache/stand-in/python/bin/python$python ]] ||
    from_conda "$PWD/.cache/stand-in/python" "python=$python" pip
