//! Compiles shaders, runs them on the device, and compares what they compute with Rust's answer.

use abi::gpu::*;
use abi::ioctl;
use gpu_device::{Gpu, Policy};
use perfvisor_gpu_compiler::{Error, Options, WordType, compile};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const LANES: usize = 48;

fn call<T: FromBytes + IntoBytes + Immutable>(
    gpu: &mut Gpu,
    request: u32,
    argument: T,
    data: &mut [u8],
) -> T {
    let mut payload = [argument.as_bytes(), data].concat();
    gpu.execute(ioctl::number(request), &mut 1, &mut payload, 0).unwrap();
    let (argument, rest) = T::read_from_prefix(&payload).ok().unwrap();
    data.copy_from_slice(rest);
    argument
}

/// What each lane `i` gets from `fn test(i: u32) -> u32`, which `functions` defines.
fn run(functions: &str) -> Vec<u32> {
    let shader = format!(
        "{functions}
        @group(0) @binding(0) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size({LANES})
        fn main(@builtin(local_invocation_index) i: u32) {{ out[i] = test(i); }}"
    );
    let compiled = compile(shader.as_bytes(), &Options::default());
    let mut object = compiled.unwrap_or_else(|error| panic!("{error}\n{shader}")).kernel.encode();

    let gpu = &mut Gpu::new(1, Policy { pc_sampling: false, device_scope: false });
    gpu.execute(OP_OPEN, &mut 0, &mut [], 0).unwrap();
    let [code, out] = [object.len(), LANES * 4].map(|size| {
        let buffer = Buffer { size: size as u64, ..Buffer::default() };
        let buffer = call(gpu, IOCTL_CREATE_BUFFER, buffer, &mut []).handle;
        Transfer { buffer, size: size as u32, ..Transfer::default() }
    });
    call(gpu, IOCTL_WRITE_BUFFER, code, &mut object);
    let kernel = call(gpu, IOCTL_LOAD_KERNEL, code.buffer, &mut []);
    let mut dispatch = Dispatch { kernel, groups: [1; 3], ..Dispatch::default() };
    (dispatch.buffers[0], dispatch.watchdog_cycles) = (out.buffer, 1 << 22);
    call(gpu, IOCTL_DISPATCH, dispatch, &mut []);
    gpu.run(u64::MAX, &|| 0);
    call(gpu, IOCTL_WAIT, (), &mut []);
    let mut words = vec![0; LANES];
    call(gpu, IOCTL_READ_BUFFER, out, words.as_mut_bytes());
    words
}

#[track_caller]
fn check(functions: &str, reference: impl Fn(u32) -> u32) {
    assert_eq!(run(functions), (0..LANES as u32).map(reference).collect::<Vec<_>>(), "{functions}");
}

#[track_caller]
fn check_body(body: &str, reference: impl Fn(u32) -> u32) {
    check(&format!("fn test(i: u32) -> u32 {{ {body} }}"), reference);
}

#[test]
fn integer_functions_follow_the_specification() {
    let check = |expression: &str, reference: fn(u32, i32) -> i64| {
        let body = format!("let s = i32(i) - 20; return u32({expression});");
        check_body(&body, |i| reference(i, i as i32 - 20) as u32);
    };
    check("100 / i + 100 % i", |i, _| 100_u32.checked_div(i).map_or(100, |q| q + 100 % i).into());
    check("s / 3 * 10 + s % 3", |_, s| (s / 3 * 10 + s % 3).into());
    check("(s >> 2) ^ -s ^ ~s", |_, s| (s >> 2 ^ -s ^ !s).into());
    check("1u << i", |i, _| 1 << (i % 32));
    check("abs(s) * sign(s) + clamp(s, -3, 4)", |_, s| (s + s.clamp(-3, 4)).into());
    check("select(1, 2, s >= 0 && !(i > 30))", |i, s| 1 + i64::from(s >= 0 && i <= 30));
    check("firstLeadingBit(i)", |i, _| i.checked_ilog2().map_or(-1, i64::from));
    check("firstLeadingBit(s)", |_, s| s.max(!s).checked_ilog2().map_or(-1, i64::from));
    check("firstTrailingBit(i)", |i, _| if i == 0 { -1 } else { i.trailing_zeros().into() });
    check("reverseBits(i) + countOneBits(i)", |i, _| (i.reverse_bits() + i.count_ones()).into());
    check("extractBits(0xabcdef12u, i, 8u)", |i, _| 0xabcd_ef12 >> i & 0xff);
    check("extractBits(s, 1u, 3u)", |_, s| (s << 28 >> 29).into());
    check("insertBits(0u, 0xffffffffu, 4u, i)", |i, _| ((1 << i) - 1) << 4);
    check("dot(vec3(s, 2, 3), vec3(4, s, 6).zyx)", |_, s| (8 * s + 12).into());
    check("any(vec2(i, 7) == vec2(3u)) || all(vec2(s) > vec2(5, 9))", |i, s| {
        (i == 3 || s > 9).into()
    });
}

#[test]
fn float_functions_follow_the_specification() {
    let check = |expression: &str, reference: fn(f32) -> f32| {
        let results = run(&format!(
            "fn test(i: u32) -> u32 {{ let x = f32(i) / 8 - 2; return bitcast<u32>({expression}); }}"
        ));
        for (lane, word) in results.into_iter().enumerate() {
            let (got, wanted) = (f32::from_bits(word), reference(lane as f32 / 8.0 - 2.0));
            assert!((got - wanted).abs() < 1e-4, "{expression} in lane {lane}: {got}, {wanted}");
        }
    };
    check("abs(x) * sign(x) + -x % 0.75", |x| x + -x % 0.75);
    check("fract(x) + round(x) * 10", |x| x - x.floor() + x.round_ties_even() * 10.0);
    check("modf(x).fract * 10 + modf(x).whole", |x| x.fract() * 10.0 + x.trunc());
    check("atan(x) + sin(radians(x)) + tanh(x)", |x| x.atan() + x.to_radians().sin() + x.tanh());
    check("inverseSqrt(x + 3) + log(x + 3)", |x| (x + 3.0).sqrt().recip() + (x + 3.0).ln());
    check("mix(2.0, 4.0, x) + step(0.5, x)", |x| 2.0 + 2.0 * x + f32::from(x >= 0.5));
    check("smoothstep(0.0, 1.0, x)", |x| x.clamp(0., 1.).powi(2) * (3. - 2. * x.clamp(0., 1.)));
    check("ldexp(x, 3) + f32(i32(x)) + f32(u32(x))", |x| 8.0 * x + x.trunc() + x.trunc().max(0.0));
    check("distance(vec2(x, 1), vec2(0, 3)) * normalize(vec2(x, 2)).y", |_| 2.0);
    check("dot(cross(vec3(x, 2, 3), vec3(4, 5, 6)), vec3(1, 2, 4))", |x| 8.0 * x - 11.0);
    check("reflect(vec2(x, x), vec2(0, 1)).y", |x| -x);
    check("(mat2x3(x, 2, 3, 4, 5, 6) * vec2(10, 1)).x", |x| 10.0 * x + 4.0);
    check("(vec3(1, 10, x) * mat2x3(1, 2, 3, 4, 5, 6)).y", |x| 54.0 + 6.0 * x);
    check("(mat2x3(x, 2, 3, 4, 5, 6) * transpose(mat2x3(1, 2, 3, 4, 5, x)))[2].x", |x| 7.0 * x);
    check("determinant(mat3x3(x, 2, 3, 4, 5, 6, 7, 8, 10))", |x| 2.0 * x - 5.0);
}

#[test]
fn lanes_take_their_own_paths() {
    let collatz = "fn steps(start: u32) -> u32 {
            var n = start;
            for (var count = 0u; ; count++) {
                if n <= 1 { return count; }
                if n % 2 == 0 { n /= 2; continue; }
                n = 3 * n + 1;
            }
            return 0;
        }
        fn test(i: u32) -> u32 { return steps(i) * 1000 + steps(i + 1); }";
    let steps = |start: u32| {
        let next = |&n: &u32| (n > 1).then(|| if n % 2 == 0 { n / 2 } else { 3 * n + 1 });
        std::iter::successors(Some(start), next).count() as u32 - 1
    };
    check(collatz, |i| steps(i) * 1000 + steps(i + 1));
    check_body(
        "var total = 0u; var n = 0u;
         loop {
             switch n % 4 { case 0, 2: { total += 1; } default: { continue; } case 3: { break; } }
             total += 100;
             continuing { n++; break if n > i; }
         }
         return total;",
        |i| (0..=i).map(|n| [101, 0, 101, 100][n as usize % 4]).sum(),
    );
    check_body(
        "var a = 0u; var b = 1u;
         for (var n = 0u; n < i; n++) { let old = a; a = b; b += old; }
         return a;",
        |i| (0..i).fold((0_u32, 1_u32), |(a, b), _| (b, a.wrapping_add(b))).0,
    );
}

#[test]
fn variables_of_every_kind_can_be_indexed_and_pointed_at() {
    check_body(
        "var v = vec4(1u, 2, 3, 4); v[i % 4] = 10; return v[1] + v[(i + 1) % 4] * 100;",
        |i| (if i % 4 == 1 { 10 } else { 2 }) + ((i + 1) % 4 + 1) * 100,
    );
    check_body("var m = mat2x2f(); m[i % 2][i / 2 % 2] = 5; return u32(m[1].x);", |i| {
        if i % 4 == 1 { 5 } else { 0 }
    });
    check_body("var a = array(1u, 2, 3); var b = array(9u); a[i] = 7; return a[2] * b[0];", |i| {
        if i < 2 { 27 } else { 63 }
    });
    check(
        "struct Cell { seen: bool, at: vec3u, flags: array<bool, 3>, tag: u32 }
         const TABLE = array(5u, 6, 7);
         var<private> calls = 40u;
         fn mark(cell: ptr<function, Cell>, n: u32) { (*cell).flags[n] = true; calls++; }
         fn test(i: u32) -> u32 {
             var cells: array<Cell, 2>;
             cells[1].tag = TABLE[i % 3];
             var copy = cells[1];
             mark(&copy, i % 3);
             mark(&copy, 2);
             return copy.tag + u32(copy.flags[0]) * 10 + u32(copy.flags[1]) * 20 + calls * 100;
         }",
        |i| 4205 + i % 3 + [10, 20, 0][i as usize % 3],
    );
}

#[test]
fn an_array_that_an_override_sizes_keeps_to_itself() {
    check(
        "override COUNT = 2u;
         var<workgroup> first: array<u32, COUNT>;
         var<workgroup> second: array<u32, 64>;
         fn test(i: u32) -> u32 { first[i] = 7; workgroupBarrier(); return first[1] + second[i]; }",
        |_| 7,
    );
}

#[test]
fn atomics_and_barriers_work_across_waves() {
    check(
        "var<workgroup> lowest: atomic<i32>;
         var<workgroup> owner: atomic<u32>;
         var<workgroup> winners: atomic<u32>;
         var<workgroup> mirror: array<vec3u, 48>;
         fn test(i: u32) -> u32 {
             mirror[47 - i] = vec3(0, 0, i);
             atomicMin(&lowest, 10 - i32(i));
             if atomicCompareExchangeWeak(&owner, 0, i + 1).exchanged { atomicAdd(&winners, 1); }
             workgroupBarrier();
             return u32(-atomicLoad(&lowest)) * 1000 + atomicLoad(&winners) * 100 + mirror[i].z;
         }",
        |i| 37_100 + 47 - i,
    );
}

/// A statement of a random program over four variables, to try the optimiser and the allocator.
enum Statement {
    Assign(usize, usize, usize, u32),
    Swap(usize, usize),
    If(usize, Vec<Statement>, Vec<Statement>),
    Repeat(usize, Vec<Statement>),
    Leave(&'static str),
}

fn random_block(random: &mut fastrand::Rng, depth: u32, is_in_loop: bool) -> Vec<Statement> {
    let statement = |_| {
        let [a, b, c] = [(); 3].map(|()| random.usize(..4));
        match random.u8(..if depth == 0 { 4 } else { 8 }) {
            0..3 => Statement::Assign(a, b, c, random.u32(..4)),
            3 => Statement::Swap(a, b),
            4 | 5 => Statement::Repeat(a, random_block(random, depth - 1, true)),
            _ => {
                let [mut then, otherwise] =
                    [(); 2].map(|()| random_block(random, depth - 1, is_in_loop));
                let exits = &["return", "break", "continue"][..if is_in_loop { 3 } else { 1 }];
                then.extend(exits.get(c).map(|&exit| Statement::Leave(exit)));
                Statement::If(a, then, otherwise)
            }
        }
    };
    (0..3).map(statement).collect()
}

const RETURN: &str = "return v0 ^ (v1 * 3) ^ (v2 * 5) ^ (v3 * 7);";

fn wgsl(block: &[Statement]) -> String {
    let statement = |statement: &Statement| match statement {
        Statement::Assign(a, b, c, k) => format!("v{a} = v{b} + v{c} * {k};"),
        Statement::Swap(a, b) => format!("{{ let old = v{a}; v{a} = v{b}; v{b} = old; }}"),
        Statement::If(a, then, otherwise) => {
            format!("if v{a} % 3 == 0 {{ {} }} else {{ {} }}", wgsl(then), wgsl(otherwise))
        }
        Statement::Repeat(a, body) => {
            format!("{{ let end = v{a} % 4; for (var n = 0u; n < end; n++) {{ {} }} }}", wgsl(body))
        }
        Statement::Leave("return") => RETURN.into(),
        Statement::Leave(exit) => format!("{exit};"),
    };
    block.iter().map(statement).collect::<Vec<_>>().join("\n")
}

fn interpret(block: &[Statement], v: &mut [u32; 4]) -> Result<(), &'static str> {
    for statement in block {
        match *statement {
            Statement::Assign(a, b, c, k) => v[a] = v[b].wrapping_add(v[c].wrapping_mul(k)),
            Statement::Swap(a, b) => v.swap(a, b),
            Statement::If(a, ref then, _) if v[a].is_multiple_of(3) => interpret(then, v)?,
            Statement::If(_, _, ref otherwise) => interpret(otherwise, v)?,
            Statement::Repeat(a, ref body) => {
                for _ in 0..v[a] % 4 {
                    match interpret(body, v) {
                        Err("break") => break,
                        Err("continue") => {}
                        outcome => outcome?,
                    }
                }
            }
            Statement::Leave(exit) => return Err(exit),
        }
    }
    Ok(())
}

#[test]
fn random_programs_agree_with_an_interpreter() {
    for seed in 0..150 {
        let block = random_block(&mut fastrand::Rng::with_seed(seed), 3, false);
        let variables = "var v0 = i; var v1 = i / 3; var v2 = 5u; var v3 = 0u;";
        check_body(&format!("{variables} {} {RETURN}", wgsl(&block)), |i| {
            let mut v = [i, i / 3, 5, 0];
            let _ = interpret(&block, &mut v);
            v.into_iter().zip([1, 3, 5, 7]).fold(0, |all, (value, k)| all ^ value.wrapping_mul(k))
        });
    }
}

fn error_of(shader: &str) -> Error {
    compile(shader.as_bytes(), &Options::default()).unwrap_err()
}

#[test]
fn an_error_has_its_line_and_its_reason() {
    const MAIN: &str = "@compute @workgroup_size(1) fn main() {";
    for (shader, reason) in [
        (format!("enable f16; {MAIN}\nvar x = 1h;\n}}"), "32 bits wide"),
        (format!("{MAIN} var x = 1u;\nx = u32(u64(x) >> 33);\n}}"), "32 bits wide"),
        ("\n@compute @workgroup_size(64, 64) fn main() {}".into(), "4096 invocations"),
        (format!("{MAIN}\nlet x = ;\n}}"), "expected expression"),
        (format!("{MAIN}\nlet x = missing;\n}}"), "`missing`"),
        (format!("{MAIN} var x = 1u;\nx = x + 1.5f;\n}}"), "Operation Add"),
        (format!("{MAIN} var x = 1.0;\nx = frexp(x).fract;\n}}"), "Frexp"),
        (format!("{MAIN}\nvar big: array<u32, 2000>; big[0] = 1;\n}}"), "private memory"),
        (
            format!("\nvar<workgroup> w: array<u32, 20000>;\n{MAIN} w[0] = 1; }}"),
            "workgroup memory",
        ),
        (
            format!(
                "\n@group(0) @binding(0) var t: texture_2d<f32>;\n{MAIN} _ = textureNumLevels(t); }}"
            ),
            "textures",
        ),
    ] {
        let error = error_of(&shader);
        assert_eq!(error.location.as_ref().map(|at| at.line), Some(2), "{error}");
        assert!(error.message.contains(reason), "{error}");
    }
    assert!(error_of("").message.contains("no compute entry point"));
    let two = format!("{MAIN} }} @compute @workgroup_size(1) fn other() {{}}");
    assert!(error_of(&two).message.contains("main, other"));
    assert!(error_of("\u{3}\u{2}#\u{7}").message.contains("cut short"));
}

#[test]
fn inlining_that_would_explode_is_refused() {
    let levels = (1..40).map(|n| format!("fn f{n}() {{ f{0}(); f{0}(); }}", n - 1));
    let levels: String = levels.collect();
    let shader =
        format!("fn f0() {{}} {levels} @compute @workgroup_size(1) fn main() {{ f39(); }}");
    assert!(error_of(&shader).message.contains("too large"));
}

#[test]
fn overrides_and_layouts_reach_the_caller() {
    let shader = "override WIDTH = 2u;
        struct Points { count: i32, at: array<vec3f> }
        @group(0) @binding(0) var<storage, read_write> unused: u32;
        @group(3) @binding(1) var<storage, read_write> points: Points;
        @compute @workgroup_size(WIDTH) fn main() { points.count = i32(arrayLength(&points.at)); }";
    let options = Options { overrides: vec![("WIDTH".into(), 7.0)], ..Options::default() };
    let compiled = compile(shader.as_bytes(), &options).unwrap();
    assert_eq!(compiled.kernel.workgroup_size, [7, 1, 1]);
    let [points] = &compiled.bindings[..] else { panic!("{:?}", compiled.bindings) };
    use WordType::{Float, Padding, Signed};
    assert_eq!(points.head, [Signed, Padding, Padding, Padding]);
    assert_eq!(points.element, [Float, Float, Float, Padding]);
}
