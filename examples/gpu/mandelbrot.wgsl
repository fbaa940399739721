// The escape time of each pixel. Neighbours leave the loop at different times, so waves diverge.
// vprof: --groups 24,16

override LIMIT: u32 = 500;

@group(0) @binding(0) var<storage, read_write> image: array<u32>;

fn escape_time(c: vec2f) -> u32 {
    var z = vec2f();
    for (var step = 0u; step < LIMIT; step++) {
        if dot(z, z) > 4.0 {
            return step;
        }
        z = vec2f(z.x * z.x - z.y * z.y, 2.0 * z.x * z.y) + c;
    }
    return LIMIT;
}

@compute @workgroup_size(8, 8)
fn mandelbrot(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    let size = groups.xy * 8;
    let c = vec2f(id.xy) / vec2f(size) * vec2f(3.0, 2.0) - vec2f(2.0, 1.0);
    image[id.y * size.x + id.x] = escape_time(c);
}
