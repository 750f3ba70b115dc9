# Compares an engine's outputs with the source's, as `trtprep verify` does. It exits with 1 if they differ.
#
# build.sh runs it in the C locale, and sets these:
#   GOLDEN    the path of golden.txt, which holds the source's values and the error that each may have
#   OUTPUTS   the path of what trtexec exported
#   PROFILE   the number of the profile whose sample it ran
#   VERSION   of trtexec, as 100 * major + minor
#
# It keeps to POSIX awk, since a device may have mawk, gawk or BusyBox. Globals are in capitals, and a function's
# parameters after the gap are its local variables.

BEGIN {
    if (!index_outputs()) {
        report("failed", "outputs.json", "is not what trtexec exports, or it is truncated")
        exit 1
    }
    while (read_header()) {
        if (FIELD["profile"] == "" || FIELD["profile"] + 0 == PROFILE + 0) {
            OUTPUT_COUNT++
            TITLE[OUTPUT_COUNT] = FIELD["title"]
            check_output(OUTPUT_COUNT)
        }
        while (WANTS_LEFT > 0)
            next_want()
    }
    check_detections()
    for (OUTPUT = 1; OUTPUT <= OUTPUT_COUNT; OUTPUT++)
        if (STATUS[OUTPUT] != "")
            report(STATUS[OUTPUT], TITLE[OUTPUT], DETAIL[OUTPUT])
    exit (HAS_FAILED || !OUTPUT_COUNT)
}

function report(status, title, detail) {
    printf "%-11s %s: %s\n", status, title, detail
    if (status == "failed")
        HAS_FAILED = 1
}

function settle(output, status, detail) {
    STATUS[output] = status
    DETAIL[output] = detail
}

# Read the "KEY VALUE" lines that stand before an output's values into FIELD. Return 0 at the end of the file.
function read_header(    line, key) {
    split("", FIELD)
    while ((getline line < GOLDEN) > 0) {
        key = substr(line, 1, index(line, " ") - 1)
        FIELD[key] = substr(line, length(key) + 2)
        if (key == "values") {
            WANTS_LEFT = FIELD[key] + 0
            RTOL = FIELD["rtol"] + 0
            IS_FLOAT = FIELD["type"] == "float"
            return 1
        }
    }
    return 0
}

# Set WANT to the text of the next golden value. ATOL and PART stay as they were, unless its line gives them.
function next_want(    words) {
    getline WANT < GOLDEN
    WANTS_LEFT--
    if (index(WANT, " ")) {
        split(WANT, words, " ")
        WANT = words[1]
        ATOL = words[2] + 0
        PART = words[3]
    }
}

# Each awk has its own idea of "nan" and "inf", so those are never taken as numbers.
function is_number(text) {
    return text ~ /^-?[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?$/
}

function magnitude(number) {
    return number < 0 ? -number : number + 0
}

# Return how far apart two values are, or -1 if they can't be compared. Equal infinities, and two NaNs, are 0 apart.
function distance(got, want, is_float) {
    if ((got "") == (want ""))
        return 0
    if (!is_number(got) || !is_number(want))
        return got == "-nan" && want == "nan" ? 0 : -1
    # Two int64 that are written differently do differ, though awk may round them to one number.
    if (!is_float && got - want == 0)
        return 1
    return magnitude(got - want)
}

function shape_text(shape) {
    return shape == "" ? "scalar" : shape
}

# Before 10.4, trtexec may export -1 for a length that depends on the data, and then none of the values.
function is_not_exported(shape,    got, want, declared, rank, axis) {
    rank = split(shape, got, "x")
    if (!index(shape, "-1") || rank != split(FIELD["shape"], want, "x"))
        return 0
    split(FIELD["declared"], declared, "x")
    for (axis = 1; axis <= rank; axis++)
        if (got[axis] != want[axis] && !(got[axis] == -1 && declared[axis] == -1))
            return 0
    return 1
}

function check_output(output,    name) {
    name = FIELD["name"]
    if (FIELD["detection"] != "")
        note_detection(output)
    if (!(name in SHAPE)) {
        settle(output, "failed", "is missing from the engine's outputs")
    } else if (FIELD["rule"] == "none") {
        settle(output, "not checked", FIELD["reason"])
    } else if (is_not_exported(SHAPE[name])) {
        settle(output, "not checked", "its length depends on the data, and this trtexec does not export such values")
    } else if (FIELD["rule"] == "overlap") {
        keep_detections(output, name)
    } else if (SHAPE[name] != FIELD["shape"]) {
        settle_other_shape(output, name)
    } else {
        open_values(name, FIELD["type"])
        measure(output)
        if (close_values() && STATUS[output] == "")
            settle(output, "failed", "has more values than its shape holds")
        if (STATUS[output] == "") {
            IS_MEASURED[output] = 1
            judge(output)
        }
    }
}

function settle_other_shape(output, name) {
    settle(output, "failed", \
        "has shape " shape_text(SHAPE[name]) ", where the reference has " shape_text(FIELD["shape"]))
}

# Go through the values once, and gather the figures that `judge` needs. Fail the output if there can be none.
function measure(output,    at, error, allowed, is_by_noise, is_kept) {
    WORST = OFF_COUNT = CHANGED_COUNT = FINITE_COUNT = WORST_OFF = MOST_USED = 0
    split("", SQUARED_ERRORS)
    split("", SQUARED_VALUES)
    is_by_noise = FIELD["rule"] == "noise"
    is_kept = FIELD["detection"] == "rows"
    for (at = 0; WANTS_LEFT > 0; at++) {
        if (!next_value())
            return settle(output, "failed", "has fewer values than its shape holds")
        next_want()
        error = distance(GOT, WANT, IS_FLOAT)
        if (error < 0)
            return settle(output, "failed", sprintf("is %.20s at element %.0f, where the source has %s", GOT, at, WANT))
        allowed = 0
        if (!index(WANT, "n")) {  # neither nan nor inf
            FINITE_COUNT++
            allowed = ATOL + RTOL * magnitude(WANT)
            if (is_by_noise) {
                SQUARED_ERRORS[PART] += error * error
                SQUARED_VALUES[PART] += WANT * WANT
            }
        }
        if (is_kept)
            keep_value(output, at, allowed)
        if (error > 0)
            count_error(at, error, allowed)
    }
}

function count_error(at, error, allowed,    used) {
    CHANGED_COUNT++
    if (error > WORST)
        WORST = error
    if (error <= allowed)
        return
    OFF_COUNT++
    if (error > WORST_OFF)
        WORST_OFF = error
    used = allowed > 0 ? error / allowed : 1e300
    if (used > MOST_USED) {
        MOST_USED = used
        WORST_TEXT = sprintf("is off by %.3g at element %.0f, where %.2g is allowed", error, at, allowed)
    }
}

# Settle an output from the figures of `measure`. `used` is the share of its tolerance that it uses.
function judge(output,    used, detail, noise) {
    if (FIELD["rule"] == "noise") {
        noise = worst_noise()
        used = noise / FIELD["most"]
        detail = sprintf("is off by at most %.2g, and by %.2f%% in the root mean square", WORST, 100 * noise)
    } else if (FIELD["rule"] == "changes") {
        used = CHANGED_COUNT ? CHANGED_COUNT / (FIELD["most"] * FINITE_COUNT) : 0
        detail = sprintf("differs in %.0f of %.0f values", CHANGED_COUNT, FINITE_COUNT)
    } else {
        used = MOST_USED
        detail = OFF_COUNT ? WORST_TEXT : sprintf("max error %.2g", WORST)
    }
    if (FIELD["note"] != "")
        detail = detail "; " FIELD["note"]

    if (!FINITE_COUNT)
        settle(output, "unverified", "it has no finite value on the golden sample, so agreement proves little")
    else if (used <= 1)
        settle(output, "passed", detail)
    else if (WORST <= FIELD["known_error"] + 0 && used <= FIELD["known_share"] + 0)
        settle(output, "passed", sprintf("max error %.2g, which is about as at conversion", WORST))
    else if (FIELD["rule"] == "each" && WORST_OFF <= FIELD["rounding"] + 0)
        settle(output, "unverified", detail ", which may be the rounding of larger values")
    else
        settle(output, "failed", detail)
}

# Return the root mean square error of the worst part of the output, as a share of that part's own.
function worst_noise(    part, norm, noise, worst) {
    worst = 0
    for (part in SQUARED_VALUES) {
        norm = root(SQUARED_VALUES[part])
        noise = root(SQUARED_ERRORS[part]) / (norm > 1e-6 ? norm : 1e-6)
        if (noise > worst)
            worst = noise
    }
    return worst
}

# Return the square root, by Newton's method. BusyBox can be built without sqrt.
function root(number,    guess, better) {
    if (number <= 0)
        return 0
    better = number > 1 ? number : 1
    do {
        guess = better
        better = (guess + number / guess) / 2
    } while (better < guess)
    return guess
}
