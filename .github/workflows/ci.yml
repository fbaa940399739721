# GitHub's runners have a KVM with hardware support, which this project's own machines lack.
# Not run yet: this file has only been checked with actionlint.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: rust:1.95-bookworm
      # Some tests make taps in network namespaces of their own, and some trace.
      options: --privileged --device /dev/kvm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Set up
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          rustup component add clippy rustfmt
          cargo xtask setup
      - name: Test this runner's KVM
        run: |
          target/debug/perfvisor doctor
          # With --accel, a KVM that cannot be used is a failure, and is not skipped.
          target/debug/perfvisor doctor --test --accel kvm
      - name: Test every accelerator
        if: ${{ !cancelled() }}
        run: target/debug/perfvisor doctor --test --json >doctor.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: doctor
          path: doctor.json
      - name: Run the checks
        if: ${{ !cancelled() }}
        run: .ci/run
