#!/usr/bin/env bash
# Tries everything that a GPU will be asked to do, offline, and writes out/gpu_check/report.txt.
# It goes on after a failure. `bash runs/gpu_check.sh tiny` rehearses it on a CPU.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python} dir=out/gpu_check failed=0
rm -rf $dir && mkdir -p $dir
export HF_HUB_OFFLINE=1

if [ "${1:-}" = tiny ]; then
  device=cpu
  size="--preset=tiny --width=16 --depth=1 --length=16 --vocab_size=300 --max_steps=2 --eval_size=4"
  bench="--preset=tiny --length=8 --steps=2 --repeats=1 --compile=False --only=sampling"
else
  device=cuda
  size="--preset=paper --batch_size=80 --max_steps=40 --eval_size=16"
  bench="--only=sampling,training"
fi

check() { # a name, then a command
  local began=$SECONDS verdict=ok
  "${@:2}" > $dir/$1.out 2> $dir/$1.err || { verdict=FAILED; failed=1; }
  {
    echo "$1: $verdict, $((SECONDS - began)) s"
    tr '\r' '\n' < $dir/$1.err | grep 'tokens/s' | tail -n 1 | sed 's/.*\[/  /; s/\]//'
    [ $verdict = ok ] || tail -q -n 2 $dir/$1.out $dir/$1.err | cut -c 1-200 | sed 's/^/  /'
    case $1 in card | bench) cat $dir/$1.out ;; esac
  } | tee -a $dir/report.txt
}
script() { "$python" "$root/$1.py" "${@:2}" --device=$device; }

check card "$python" -c "import torch
print(torch.cuda.get_device_name() if '$device' == 'cuda' else 'CPU', '; torch', torch.__version__)"
[ $device = cpu ] || check tests "$python" -m pytest -q "$root/tests" -m "cuda and not hub"
check train-uniform script train $size --data=andersen --ctr_lambda=0.02 --out_dir=$dir/uniform
# T5 would be a download, so the flow takes its latents from a table.
check train-flow script train $size --data=andersen --loss=flow --encoder=table --out_dir=$dir/flow
check sample-flow script sample --ckpt=$dir/flow --ace_lambda=2 --direction_samples=16
check probe-uniform script probe churn --ckpt=$dir/uniform --num_samples=8 --out_dir=$dir
check probe-flow script probe drift --ckpt=$dir/flow --direction_samples=16 --num_samples=8 --out_dir=$dir
check bench script bench $bench
rm -f $dir/*/*.pt # gigabytes
exit $failed
