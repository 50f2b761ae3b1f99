/* The pieces in which kernels and quantizers take a row. */
#pragma once

/* A run is 32 values, and a span is 256, or what is left at the end of a row. */
enum { RUN = 32, SPAN_RUNS = 8, SPAN = RUN * SPAN_RUNS };
