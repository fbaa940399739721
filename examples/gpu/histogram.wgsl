// Counts the bytes of `data` by value: first within each workgroup, and then in the buffer.
// vprof: --groups 8 --buffer data=random:30000

const BINS = 256u;

@group(0) @binding(0) var<storage> data: array<u32>;
@group(0) @binding(1) var<storage, read_write> bins: array<atomic<u32>, BINS>;

var<workgroup> own_bins: array<atomic<u32>, BINS>;

@compute @workgroup_size(BINS)
fn histogram(
    @builtin(global_invocation_id) id: vec3u,
    @builtin(local_invocation_index) lane: u32,
    @builtin(num_workgroups) groups: vec3u,
) {
    for (var word = id.x; word < arrayLength(&data); word += groups.x * BINS) {
        for (var shift = 0u; shift < 32; shift += 8) {
            atomicAdd(&own_bins[(data[word] >> shift) & 0xff], 1u);
        }
    }
    workgroupBarrier();
    atomicAdd(&bins[lane], atomicLoad(&own_bins[lane]));
}
