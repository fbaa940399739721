//! XSAVE area layouts and the semantics of the XSAVE instruction family, over bytes.
