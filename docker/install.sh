#!/usr/bin/env bash
# Adds draftgate, an init and a user to a vLLM image.
set -euo pipefail

package_folder() {
    python3 -c 'import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
print(spec.submodule_search_locations[0] if spec else "")' "$1"
}

if [[ -z $(package_folder vllm) ]]; then
    echo "BASE_IMAGE has no vLLM for its python3. Use one of vLLM's own images." >&2
    exit 1
fi

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends tini make
rm -rf /var/lib/apt/lists/*

# Pin all that the base holds: pip may add packages, and fails rather than change one.
# Some of Ubuntu's own packages have versions that pip cannot parse.
version='[0-9.]+((a|b|rc)[0-9]+)?(\.post[0-9]+)?(\.dev[0-9]+)?(\+[A-Za-z0-9.]+)?'
python3 -m pip list --format=freeze --exclude draftgate | grep -E "==$version\$" >/tmp/pins.txt
python3 -m pip install --no-cache-dir --constraint /tmp/pins.txt '/opt/draftgate[test]'
rm /tmp/pins.txt

python3 -m draftgate.training.install

# The base may lack bytecode, which only root can write: every process would compile it anew.
# All that lies beside vLLM and torch, as their dependencies take as long to compile as they do.
# A few files are templates that do not compile.
for package in vllm torch; do
    folder=$(package_folder $package)
    [[ -z $folder ]] || python3 -m compileall -qq -j 0 "$(dirname "$folder")" || true
done

groupadd --gid 10001 draftgate
useradd --uid 10001 --gid draftgate --groups video --no-log-init --no-create-home draftgate
# Open to all, so that `--user` works too.
install --directory --owner draftgate --group draftgate --mode 1777 /home/draftgate /cache

# A strict umask on the building host, and some of AITER's files, would shut that user out.
chmod -R a+rX /opt/draftgate
if aiter=$(package_folder aiter) && [[ $aiter ]]; then
    find "$aiter" ! -type l ! -perm -o+r -exec chmod a+rX {} +
fi
