// c = a * b, for square matrices stored by rows. Each invocation computes one element.
// vprof: --groups 16,16 --buffer a=random --buffer b=random

@group(0) @binding(0) var<storage> a: array<f32>;
@group(0) @binding(1) var<storage> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;

@compute @workgroup_size(8, 8)
fn matmul(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let size = groups.x * 8;
    var sum = 0.0;
    for (var k = 0u; k < size; k++) {
        sum += a[id.y * size + k] * b[k * size + id.x];
    }
    c[id.y * size + id.x] = sum;
}
