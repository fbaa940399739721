//! Sections that are well formed and wrong, for testing the checks that a part makes on its state.

use ciborium::Value;

use crate::Section;

impl Section {
    /// Copies of this section, each with one value changed. Every value has its turn.
    pub fn tampered(&self) -> impl Iterator<Item = Self> {
        let state = ciborium::from_reader(self.body()).expect("the section is CBOR");
        variants(&state).into_iter().map(|state| {
            let mut body = Vec::new();
            ciborium::into_writer(&state, &mut body).expect("a value is plain data");
            Self { body, ..*self }
        })
    }
}

fn variants(value: &Value) -> Vec<Value> {
    let mut changed: Vec<Value> = match value {
        Value::Integer(number) => {
            let number = i128::from(*number) as u64;
            let near = [number.wrapping_sub(1), number.wrapping_add(1), number.wrapping_mul(2)];
            let edges = [0, u8::MAX.into(), u16::MAX.into(), u32::MAX.into(), u64::MAX];
            near.into_iter().chain(edges).map(Value::from).collect()
        }
        Value::Bool(flag) => vec![(!flag).into()],
        Value::Null => vec![0.into(), 1.into()],
        Value::Text(_) => vec!["".into()],
        Value::Bytes(bytes) => {
            let inverted = bytes.iter().map(|byte| !byte).collect();
            resized(bytes).into_iter().chain([inverted]).map(Value::Bytes).collect()
        }
        Value::Array(items) => {
            let inner = each_changed(items, |item| item);
            resized(items).into_iter().chain(inner).map(Value::Array).collect()
        }
        Value::Map(fields) => {
            each_changed(fields, |(_, value)| value).into_iter().map(Value::Map).collect()
        }
        _ => Vec::new(),
    };
    changed.push(Value::Null);
    changed.retain(|variant| variant != value);
    changed
}

fn resized<T: Clone>(items: &[T]) -> [Vec<T>; 3] {
    [Vec::new(), items[..items.len().saturating_sub(1)].to_vec(), [items, items].concat()]
}

fn each_changed<T: Clone>(items: &[T], value_of: fn(&mut T) -> &mut Value) -> Vec<Vec<T>> {
    let with_changed = |index: usize| {
        variants(value_of(&mut items[index].clone())).into_iter().map(move |variant| {
            let mut items = items.to_vec();
            *value_of(&mut items[index]) = variant;
            items
        })
    };
    (0..items.len()).flat_map(with_changed).collect()
}
