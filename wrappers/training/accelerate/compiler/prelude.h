// What the generated loops call. It needs GCC or Clang, and no header.

#define INLINE static inline __attribute__((always_inline))
typedef long long int64;
typedef unsigned char uint8;
constexpr float infinity = __builtin_inff();

// As in torch, these keep a NaN, so that a diverged run is still noticed.
template <class T> INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
// Nested, those two would leave GCC with branches that it cannot put in vectors.
template <class T> INLINE T clamp(T x, T low, T high) {
    const T raised = (x < low ? low : x) + (low != low ? low : 0);
    return (raised > high ? high : raised) + (high != high ? high : 0);
}
template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T inverted(T x) { return ~x; }
INLINE bool inverted(bool x) { return !x; }
INLINE int64 modulo(int64 a, int64 b) { int64 r = b == -1 ? 0 : a % b; return r && (r < 0) != (b < 0) ? r + b : r; }

// The C library takes one number at a time. These have no branches, so that loops over them use vector instructions.

INLINE float from_bits(unsigned bits) { float x; __builtin_memcpy(&x, &bits, 4); return x; }
INLINE unsigned to_bits(float x) { unsigned bits; __builtin_memcpy(&bits, &x, 4); return bits; }

// With x = n ln 2 + r, this is e^r - 1 by Taylor's series, and `half` is 2^(n - 1).
INLINE float reduced_exp(float x, float& half) {
    float shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // adding 1.5 * 2^23 rounds it
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, so that the first product is exact
    half = from_bits((to_bits(shifted) + 126) << 23);
    float tail = 1.f / 120 + r * (1.f / 720 + r * (1.f / 5040));
    return r + r * r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * tail)));
}

INLINE float Exp(float x) {
    float half, rest = reduced_exp(x < -86 ? -86 : x > 89 ? 89 : x, half);
    return x < -86 ? 0 : (2 + 2 * rest) * half;
}

INLINE float Expm1(float x) {
    float half, rest = reduced_exp(x < -20 ? -20 : x > 89 ? 89 : x, half);
    return 2 * (half * rest + (half - 0.5f));
}

INLINE float Tanh(float x) {
    float size = __builtin_fabsf(x), half, rest = reduced_exp(size > 10 ? 20 : 2 * size, half);
    float scaled = half * rest + (half - 0.5f);
    return __builtin_copysignf(scaled / (scaled + 1), x);
}

// With x = 2^n m and m within a factor of sqrt(2) of 1, log m = 2 artanh((m - 1) / (m + 1)).
INLINE float Log(float x) {
    unsigned bits = to_bits(x < 1e-30f ? x * 16777216.f : x) - 0x3f3504f3;
    float n = float(int(bits) >> 23) - (x < 1e-30f ? 24.f : 0.f), m = from_bits((bits & 0x7fffff) + 0x3f3504f3);
    float s = (m - 1) / (m + 1), t = s * s;
    float result = n * 0.693147181f + s * (2 + t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9)))));
    result = x < infinity ? result : x;
    result = x == 0 ? -infinity : result;
    return x < 0 ? __builtin_nanf("") : result;
}

INLINE float Log1p(float x) {
    float sum = 1 + x, result = Log(sum) * (x / (sum - 1));  // the ratio undoes the rounding of the sum
    return (sum == 1) | (x == infinity) ? x : result;
}

INLINE float Sqrt(float x) { return __builtin_sqrtf(x); }

INLINE float Asinh(float x) {
    float size = __builtin_fabsf(x), small = Log1p(size + x * x / (1 + Sqrt(1 + x * x)));
    return __builtin_copysignf(size > 1e4f ? Log(size) + 0.693147181f : small, x);
}

INLINE double Sqrt(double x) { return __builtin_sqrt(x); }
INLINE double Exp(double x) { return __builtin_exp(x); }
INLINE double Expm1(double x) { return __builtin_expm1(x); }
INLINE double Tanh(double x) { return __builtin_tanh(x); }
INLINE double Asinh(double x) { return __builtin_asinh(x); }
INLINE double Log(double x) { return __builtin_log(x); }
INLINE double Log1p(double x) { return __builtin_log1p(x); }
template <class T> INLINE T Sigmoid(T x) { return 1 / (1 + Exp(-x)); }

// The place of the first largest or smallest entry, or of the first NaN.
template <bool largest, int64 count, int64 stride, class T> INLINE int64 extreme(const T* x) {
    int64 place = 0;
    T best = x[0];
    for (int64 i = 1; i < count; i++) {
        T entry = x[i * stride];
        bool better = !(largest ? entry <= best : entry >= best) & (best == best);
        place = better ? i : place;
        best = better ? entry : best;
    }
    return place;
}

// How many of the sorted bounds lie below x, or with `right` not above it. For a few, counting beats a search.
template <bool right, int count, class T> INLINE int bucket(T x, const T* bounds) {
    int beyond = 0;
    _Pragma("GCC unroll 128") for (int i = 0; i < count; i++) beyond += right ? bounds[i] > x : bounds[i] >= x;
    return count - beyond;
}

// ZIP(i) names the entries of two vectors in turn, from entry i of each.
#define ZIP4(i) i, i + lanes, i + 1, i + 1 + lanes
#if defined(__AVX512F__)
constexpr int lanes = 16;
#define ZIP(i) ZIP4(i), ZIP4(i + 2), ZIP4(i + 4), ZIP4(i + 6)
#elif defined(__AVX__)
constexpr int lanes = 8;
#define ZIP(i) ZIP4(i), ZIP4(i + 2)
#else
constexpr int lanes = 4;
#define ZIP(i) ZIP4(i)
#endif
typedef float Vector __attribute__((vector_size(4 * lanes)));
typedef float Unaligned __attribute__((vector_size(4 * lanes), aligned(4)));

#if defined(__clang__)
#define SHUFFLE __builtin_shufflevector
#else
typedef int Places __attribute__((vector_size(4 * lanes)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Places{__VA_ARGS__})
#endif

// OpenMP's reduction would end by taking a vector's entries one by one. This halves their number in each round.
template <class Join> INLINE float joined(Vector x, Join join) {
    _Pragma("GCC unroll 4") for (int size = 1; size < lanes; size *= 2)
        x = join(SHUFFLE(x, x, ZIP(0)), SHUFFLE(x, x, ZIP(lanes / 2)));
    return x[0];
}

// Of a row that fills at least one vector. The last vector overlaps the others.
template <int64 count> INLINE float row_maximum(const float* x) {
    auto larger = [](Vector a, Vector b) { return (a > b) | (a != a) ? a : b; };
    Vector best = *(const Unaligned*)(x + count - lanes);
    for (int64 i = 0; i < count - lanes; i += lanes) best = larger(*(const Unaligned*)(x + i), best);
    return joined(best, larger);
}

// The mean of a term over the entries of some rows. The term gets whole vectors, and then the rest as floats.
template <int64 count, class Term, class... Rows> INLINE float row_mean(Term term, Rows... rows) {
    Vector sums = {};
    for (int64 i = 0; i + lanes <= count; i += lanes) sums += term(Vector(*(const Unaligned*)(rows + i))...);
    float sum = joined(sums, [](Vector a, Vector b) { return a + b; });
    for (int64 i = count - count % lanes; i < count; i++) sum += term(rows[i]...);
    return sum / count;
}

// Layer normalisation of one row. `gain` is 1 / its deviation.

template <int64 size> INLINE void layer_norm(
    float* out, float* mean, float* gain, const float* x, const float* weight, const float* bias, float eps
) {
    const float centre = *mean = row_mean<size>([](auto x) { return x; }, x);
    const float scale = *gain = 1 / Sqrt(row_mean<size>([=](auto x) { return (x - centre) * (x - centre); }, x) + eps);
    _Pragma("omp simd") for (int64 i = 0; i < size; i++) out[i] = (x[i] - centre) * scale * weight[i] + bias[i];
}

// It adds to the gradients of the weight and the bias, which all rows share.
template <int64 size> INLINE void layer_norm_backward(
    float* of_x, float* of_weight, float* of_bias, const float* of_out,
    const float* x, const float* mean, const float* gain, const float* weight
) {
    const float centre = *mean, scale = *gain;
    const float shift = row_mean<size>([](auto g, auto w) { return g * w; }, of_out, weight);
    const float along = row_mean<size>([=](auto g, auto w, auto x) { return g * w * (x - centre); }, of_out, weight, x);
    _Pragma("omp simd") for (int64 i = 0; i < size; i++) {
        const float gradient = of_out[i], normal = (x[i] - centre) * scale;
        of_x[i] = (gradient * weight[i] - shift - normal * along * scale) * scale;
        of_weight[i] += gradient * normal, of_bias[i] += gradient;
    }
}

// Matrix products. A tile of the result stays in vector registers while a strip of the right factor passes by.
// Sizes and strides are arguments, as a copy of this code for each shape would take seconds to compile.

struct Matrix {
    float* start;
    int64 down, across;
    float& operator()(int64 row, int64 column) const { return start[row * down + column * across]; }
    Matrix from(int64 row, int64 column) const { return {&(*this)(row, column), down, across}; }
};

__attribute__((noinline)) static void add_bias(Matrix out, Matrix sums, Matrix bias, int64 rows, int64 columns) {
    for (int64 j = 0; j < columns; j++)
        _Pragma("omp simd simdlen(1)") for (int64 i = 0; i < rows; i++) out(i, j) = sums(i, j) + bias(i, j);
}

// Tiles of `height` rows, over all `rows`, which is a multiple of that.
template <int height, int vectors> __attribute__((noinline))
static void tiles(Matrix out, Matrix left, const Vector* strip, Matrix bias, int64 rows, int64 columns, int64 depth) {
    for (int64 row = 0; row < rows; row += height) {
        Vector sums[height * vectors] = {};
        const float* entry = &left(row, 0);
        for (int64 k = 0; k < depth; k++, entry += left.across)
            _Pragma("GCC unroll 16") for (int n = 0; n < height * vectors; n++)
                sums[n] += entry[n / vectors * left.down] * strip[k * vectors + n % vectors];

        if (columns == vectors * lanes && out.across == 1 && bias.across == 1) {
            _Pragma("GCC unroll 16") for (int n = 0; n < height * vectors; n++) {
                const int64 i = row + n / vectors, j = n % vectors * lanes;
                *(Unaligned*)(&out(i, 0) + j) = sums[n] + *(Unaligned*)(&bias(i, 0) + j);
            }
        } else {
            Vector spilled[height * vectors];  // indexing the sums themselves would keep them out of registers
            _Pragma("GCC unroll 16") for (int n = 0; n < height * vectors; n++) spilled[n] = sums[n];
            add_bias(out.from(row, 0), {(float*)spilled, vectors * lanes, 1}, bias.from(row, 0), height, columns);
        }
    }
}

// Zipping a square's upper rows with its lower ones, log2(lanes) times over, transposes it.
static void transpose(Vector* to, int64 to_stride, const float* from, int64 from_stride) {
    Vector rows[lanes], zipped[lanes];
    _Pragma("GCC unroll 16") for (int i = 0; i < lanes; i++) rows[i] = *(const Unaligned*)(from + i * from_stride);
    _Pragma("GCC unroll 4") for (int size = 1; size < lanes; size *= 2) {
        _Pragma("GCC unroll 8") for (int i = 0; i < lanes / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + lanes / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + lanes / 2], ZIP(lanes / 2));
        }
        _Pragma("GCC unroll 16") for (int i = 0; i < lanes; i++) rows[i] = zipped[i];
    }
    _Pragma("GCC unroll 16") for (int i = 0; i < lanes; i++) to[i * to_stride] = rows[i];
}

// Copy some columns of the right factor, so that each of its rows is whole vectors.
static void fill_strip(Vector* strip, int64 vectors, Matrix right, int64 columns, int64 depth) {
    int64 k = 0;
    if (columns % lanes == 0 && right.across == 1)
        for (; k < depth; k++)
            for (int64 v = 0; v < vectors; v++) strip[k * vectors + v] = *(Unaligned*)&right(k, v * lanes);
    if (columns % lanes == 0 && right.down == 1)  // as a layer's weights lie
        for (; k + lanes <= depth; k += lanes)
            for (int64 v = 0; v < vectors; v++)
                transpose(strip + k * vectors + v, vectors, &right(k, v * lanes), right.across);
    for (int64 rest = k; rest < depth; rest++) strip[(rest + 1) * vectors - 1] = Vector{};
    for (int64 j = 0; j < columns; j++)
        _Pragma("omp simd simdlen(1)") for (int64 rest = k; rest < depth; rest++)
            ((float*)strip)[rest * vectors * lanes + j] = right(rest, j);
}

// out [rows, columns] = left [rows, depth] times right [depth, columns], plus bias. `n` has the sizes, then strides.
__attribute__((noinline)) static void product(float* out_, float* left_, float* right_, float* bias_, const int64* n) {
    constexpr int64 width = 2 * lanes, height = lanes == 16 ? 8 : 6, deepest = 256;  // to fit registers and the cache
    const Matrix out{out_, n[3], n[4]}, left{left_, n[5], n[6]}, right{right_, n[7], n[8]}, bias{bias_, n[9], n[10]};
    const int64 rows = n[0], rest = rows % height;
    Vector strip[2 * deepest];
    for (int64 k = 0; k < n[2]; k += deepest)
        for (int64 j = 0; j < n[1]; j += width) {
            int64 depth = minimum(deepest, n[2] - k), columns = minimum(width, n[1] - j), two = columns > lanes;
            if (j && !k) j += columns - (1 + two) * lanes, columns = (1 + two) * lanes;  // overlap, to fill vectors
            const Matrix o = out.from(0, j), l = left.from(0, k), b = k ? o : bias.from(0, j);
            fill_strip(strip, 1 + two, right.from(k, j), columns, depth);
            (two ? tiles<height, 2> : tiles<height, 1>)(o, l, strip, b, rows - rest, columns, depth);
            (two ? tiles<1, 2> : tiles<1, 1>)(
                o.from(rows - rest, 0), l.from(rows - rest, 0), strip, b.from(rows - rest, 0), rest, columns, depth);
        }
}
