// Adds up `values`. Each workgroup folds its part in shared memory, with a barrier between rounds.
// vprof: --groups 196 --buffer values=index:50000

const LANES = 256u;

@group(0) @binding(0) var<storage> values: array<u32>;
@group(0) @binding(1) var<storage, read_write> total: atomic<u32>;

var<workgroup> partial: array<u32, LANES>;

@compute @workgroup_size(LANES)
fn reduce(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {
    if id.x < arrayLength(&values) {
        partial[lane] = values[id.x];
    }
    for (var half = LANES / 2; half > 0; half /= 2) {
        workgroupBarrier();
        if lane < half {
            partial[lane] += partial[lane + half];
        }
    }
    if lane == 0 {
        atomicAdd(&total, partial[0]);
    }
}
