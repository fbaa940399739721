//! Sections that are well formed and wrong, for testing the checks that a part makes on its state.

use ciborium::Value;

use crate::Section;

impl Section {
    /// Copies of this section, each with one value changed. Every value has its turn.
    pub fn tampered(&self) -> impl Iterator<Item = Self> {
        let state = ciborium::from_reader(self.body()).expect("the section is CBOR");
        variants(&state).into_iter().map(|state| self.with_state(&state))
    }

    /// A copy with one value changed, where `random` decides which and how.
    pub fn mutated(&self, mut random: impl FnMut() -> u64) -> Self {
        let Ok(mut state) = ciborium::from_reader(self.body()) else { return self.clone() };
        mutate(&mut state, &mut random);
        self.with_state(&state)
    }

    fn with_state(&self, state: &Value) -> Self {
        let mut body = Vec::new();
        ciborium::into_writer(state, &mut body).expect("a value is plain data");
        Self { body, ..*self }
    }
}

fn mutate(value: &mut Value, random: &mut impl FnMut() -> u64) {
    let [kind, rest @ ..] = random().to_le_bytes();
    let index = usize::from(u16::from_le_bytes([rest[0], rest[1]]));
    match value {
        Value::Map(fields) if !fields.is_empty() => {
            let index = index % fields.len();
            mutate(&mut fields[index].1, random);
        }
        Value::Array(items) if !items.is_empty() => {
            let index = index % items.len();
            match kind {
                ..16 => drop(items.remove(index)),
                16..32 => items.push(items[index].clone()),
                _ => mutate(&mut items[index], random),
            }
        }
        Value::Bytes(bytes) if !bytes.is_empty() && kind >= 16 => {
            let index = index % bytes.len();
            bytes[index] = rest[2];
        }
        Value::Text(text) if kind >= 16 => {
            text.insert(text.floor_char_boundary(index % (text.len() + 1)), rest[2].into());
        }
        Value::Integer(number) if kind >= 128 => {
            *number = (i128::from(*number) as u64 ^ 1 << (index % 64)).into();
        }
        Value::Integer(number) if kind >= 64 => *number = (random() >> (index % 64)).into(),
        _ => {
            let mut all = variants(value);
            *value = all.swap_remove(index % all.len());
        }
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
