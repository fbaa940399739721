//! Statistics that add up over vCPUs.

/// Defines a set of counters that add up over vCPUs. Each one's name is its key in the JSON.
#[macro_export]
macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, serde::Serialize)]
        pub struct $name {
            $(#[doc = $label] $(#[$field_doc])* pub $field: u64,)*
        }

        impl $name {
            /// Each counter's label and value.
            pub fn rows(&self) -> impl Iterator<Item = (&'static str, u64)> {
                self.entries().map(|(_, label, count)| (label, count))
            }

            /// Each counter's name, label and value.
            pub fn entries(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
                [$((stringify!($field), $label, self.$field)),*].into_iter()
            }
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }
    };
}
