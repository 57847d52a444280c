#pragma once

// Marks what Python loads. All else is hidden, so the builds for each instruction set never mix.
#define HLOSERVE_EXPORT extern "C" __attribute__((visibility("default")))
