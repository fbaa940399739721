//! A guest's CPUID table, derived from one CPU and PMU model and checked for consistency.
