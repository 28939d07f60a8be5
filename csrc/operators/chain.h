/* Runs several steps, its stages, one band of lines at a time, so that what one stage makes is
 * still in the core's cache when the next reads it. A task is one band of one image.
 *
 * A map that a later stage reads is a window of lines in the thread's scratch. A thread that goes
 * on to a neighbouring band keeps the lines that both need; any other computes them again. A stage
 * is an ordinary kernel, which is told that the band is the whole image. Its scratch must not grow
 * when the image's edge cuts its input short.
 * Scratch: the lines that are held, the windows, then the stages' own. */
#include "../executor/isa.h"
#include "../platform/clock.h"
#include "tasks.h"

#include <string.h>

#define CACHE_LINE 64

/* The kernels of the instruction set that is being compiled. */
#define KERNELS_NAMED(isa) qf_isa_##isa
#define KERNELS_OF(isa) KERNELS_NAMED(isa)
extern const qf_isa KERNELS_OF(QF_ISA);

typedef struct {
  qf_int first, end;
} line_range;

/* By stage: the lines of its output that are in a window, and those of the window that it opens. */
typedef struct {
  line_range output[QF_CHAIN_STAGES], window[QF_CHAIN_STAGES];
} held_lines;

INLINE qf_int count_of(line_range r) { return max(r.end - r.first, 0); }

INLINE line_range common_lines(line_range a, line_range b) {
  return (line_range){max(a.first, b.first), min(a.end, b.end)};
}

INLINE line_range spanned_lines(line_range a, line_range b) {
  if (!count_of(a) || !count_of(b)) return count_of(a) ? a : b;
  return (line_range){min(a.first, b.first), max(a.end, b.end)};
}

/* What is still to be computed. Lines that are held in the middle save nothing. */
INLINE line_range missing_lines(line_range needed, line_range held) {
  const line_range kept = common_lines(needed, held);
  if (!count_of(kept)) return needed;
  if (kept.first == needed.first) return (line_range){kept.end, needed.end};
  if (kept.end == needed.end) return (line_range){needed.first, kept.first};
  return needed;
}

/* At least one line, even where all windows lie in the padding. */
INLINE line_range input_lines(const qf_link *link, line_range output) {
  const qf_int first = min(max(output.first * link->stride - link->top, 0), link->input_lines - 1);
  const qf_int end = (output.end - 1) * link->stride - link->top + link->reach;
  return (line_range){first, min(max(end, first + 1), link->input_lines)};
}

/* A band's share of a map that has to be whole. */
INLINE line_range own_lines(const qf_chain *p, const qf_link *link, qf_int band) {
  return (line_range){band * p->band_lines * link->lines / p->lines,
                      min((band + 1) * p->band_lines, p->lines) * link->lines / p->lines};
}

INLINE void find_links(const qf_chain *p, qf_link *links[QF_CHAIN_STAGES]) {
  char *next = (char *)(p + 1);
  for (qf_int i = 0; i < p->stages; i++) {
    links[i] = (qf_link *)next;
    next += sizeof(qf_link) + (size_t)links[i]->argument_bytes;
  }
}

INLINE void ask_sources(const qf_access *read, line_range lines, held_lines *needed) {
  for (qf_int i = 0; read->sources >> i; i++)
    if (read->sources >> i & 1) needed->output[i] = spanned_lines(needed->output[i], lines);
}

/* Works back from the band's outputs to the lines that each stage must hold. */
static void find_needs(const qf_chain *p, qf_link *const *links, qf_int band,
                       const held_lines *held, held_lines *needed) {
  memset(needed, 0, sizeof *needed);
  for (qf_int i = p->stages - 1; i >= 0; i--) {
    const qf_link *link = links[i];
    line_range *output = &needed->output[i];
    if (link->whole) *output = spanned_lines(*output, own_lines(p, link, band));
    if (link->y.window) {
      line_range *window = &needed->window[link->y.window - 1];
      *window = spanned_lines(*window, *output);
    }
    const line_range missing = missing_lines(*output, held->output[i]);
    if (!count_of(missing)) continue;
    ask_sources(&link->a, input_lines(link, missing), needed);
    ask_sources(&link->b, missing, needed);
    ask_sources(&link->c, missing, needed);
  }
}

/* A copy of a stage's arguments, with the sizes of these output lines. */
static void narrow_stage(const qf_link *link, line_range output, qf_stage_arguments *to) {
  const line_range input = input_lines(link, output);
  const qf_int top = input.first - (output.first * link->stride - link->top);
  qf_window *window = 0;
  memcpy(to, link + 1, (size_t)link->argument_bytes);
  switch (link->kernel) {
  case QF_KERNEL_gemm:
    window = &to->gemm.window;
    to->gemm.rows = count_of(output) * window->out_width;
    break;
  case QF_KERNEL_depthwise: window = &to->depthwise.window; break;
  case QF_KERNEL_winograd: window = &to->winograd.window; break;
  case QF_KERNEL_pool:
    to->pool.down.size = count_of(input);
    to->pool.down.outputs = count_of(output);
    to->pool.down.padding = top;
    break;
  case QF_KERNEL_map: to->map.walk.shape[2] = count_of(output); break;
  case QF_KERNEL_copy: to->copy.walk.shape[2] = count_of(output); break;
  }
  if (!window) return;
  window->height = count_of(input);
  window->out_height = count_of(output);
  window->top = top;
}

INLINE qf_work prepare_link(const qf_link *link, qf_stage_arguments *arguments) {
  return KERNELS_OF(QF_ISA).prepare[link->kernel](arguments,
                                                  (qf_team){.threads = 1, .task_cycles = 1});
}

/* The most scratch that a stage takes for up to so many lines, which it sees with all their input.
 */
static qf_int most_scratch(const qf_link *link, qf_int most_lines) {
  qf_int bytes = 0;
  for (qf_int lines = 1; lines <= most_lines; lines++) {
    const qf_int first = max(min(ceil_div(link->top, link->stride), link->lines - lines), 0);
    qf_stage_arguments arguments;
    narrow_stage(link, (line_range){first, first + lines}, &arguments);
    bytes = max(bytes, prepare_link(link, &arguments).scratch_bytes);
  }
  return bytes;
}

PREPARE qf_prepare_chain(void *arguments, qf_team team) {
  qf_chain *p = (qf_chain *)arguments;
  qf_link *links[QF_CHAIN_STAGES];
  find_links(p, links);
  p->lines = links[p->stages - 1]->lines;
  p->band_lines = min(p->band_lines, ceil_div(p->images * p->lines, team.threads));
  p->bands = ceil_div(p->lines, p->band_lines);

  /* A thread that holds nothing needs the most. */
  const held_lines nothing = {0};
  qf_int computed[QF_CHAIN_STAGES] = {0}, windowed[QF_CHAIN_STAGES] = {0};
  for (qf_int band = 0; band < p->bands; band++) {
    held_lines needed;
    find_needs(p, links, band, &nothing, &needed);
    for (qf_int i = 0; i < p->stages; i++) {
      computed[i] = max(computed[i], count_of(needed.output[i]));
      windowed[i] = max(windowed[i], count_of(needed.window[i]));
    }
  }
  qf_int used = round_up(sizeof(held_lines), CACHE_LINE), own = 0;
  for (qf_int i = 0; i < p->stages; i++) {
    links[i]->window_offset = used;
    used += round_up(windowed[i] * links[i]->y.line_bytes, CACHE_LINE);
    own = max(own, most_scratch(links[i], computed[i]));
  }
  p->scratch_offset = used;
  return (qf_work){.tasks = p->images * p->bands, .scratch_bytes = used + own};
}

/* Moves the lines that stay to their new places. */
INLINE void slide_window(char *window, qf_int line_bytes, line_range from, line_range to) {
  const line_range kept = common_lines(from, to);
  if (count_of(kept))
    memmove(window + (kept.first - to.first) * line_bytes,
            window + (kept.first - from.first) * line_bytes, (size_t)(count_of(kept) * line_bytes));
}

/* What a task knows of its band. */
typedef struct {
  qf_link *links[QF_CHAIN_STAGES];
  held_lines needed;
  qf_int image;
  char *scratch;
} chain_band;

/* The address of a line. In a window, the stage's own pointer is an offset into the line. */
INLINE char *line_of(const chain_band *b, const qf_link *link, const qf_access *a, qf_int line) {
  char *given;
  memcpy(&given, (const char *)(link + 1) + a->field, sizeof given);
  if (!a->window) return given + b->image * a->image_bytes + line * a->line_bytes;
  const qf_int opener = a->window - 1;
  return b->scratch + b->links[opener]->window_offset + (intptr_t)given +
         (line - b->needed.window[opener].first) * a->line_bytes;
}

INLINE void point_at_line(const chain_band *b, const qf_link *link, const qf_access *a, qf_int line,
                          qf_stage_arguments *arguments) {
  if (!a->used) return;
  char *const address = line_of(b, link, a, line);
  memcpy((char *)arguments + a->field, &address, sizeof address);
}

/* The kernels that can be stages never fail. */
static void run_link(const chain_band *b, const qf_link *link, line_range output, char *scratch) {
  qf_stage_arguments arguments;
  narrow_stage(link, output, &arguments);
  point_at_line(b, link, &link->y, output.first, &arguments);
  point_at_line(b, link, &link->a, input_lines(link, output).first, &arguments);
  point_at_line(b, link, &link->b, output.first, &arguments);
  point_at_line(b, link, &link->c, output.first, &arguments);
  const qf_int tasks = prepare_link(link, &arguments).tasks;
  for (qf_int i = 0; i < tasks; i++)
    KERNELS_OF(QF_ISA).run[link->kernel](
        &arguments, (qf_task){.index = i, .previous = i - 1, .scratch = scratch});
}

/* Copies lines from a window to the whole map, of whose channels the stage may own only some. */
static void publish(const chain_band *b, const qf_link *link, line_range lines) {
  if (!count_of(lines)) return;
  const qf_int bytes = count_of(lines) * link->y.line_bytes;
  const char *from = line_of(b, link, &link->y, lines.first);
  char *to = (char *)link->map + b->image * link->y.image_bytes + lines.first * link->y.line_bytes;
  if (link->channel_bytes == link->pixel_bytes)
    memcpy(to, from, (size_t)bytes);
  else
    for (qf_int at = 0; at < bytes; at += link->pixel_bytes)
      copy_bytes(to + at, from + at, link->channel_bytes);
}

static int qf_run_chain(const void *arguments, qf_task task) {
  const qf_chain *p = (const qf_chain *)arguments;
  const qf_int band = task.index % p->bands;
  held_lines *const held = (held_lines *)task.scratch;
  chain_band b;
  b.image = task.index / p->bands;
  b.scratch = task.scratch;
  if (task.previous < 0 || task.previous / p->bands != b.image) memset(held, 0, sizeof *held);
  find_links(p, b.links);
  find_needs(p, b.links, band, held, &b.needed);
  for (qf_int i = 0; i < p->stages; i++) {
    const qf_link *link = b.links[i];
    const double started = task.stage_seconds ? qf_seconds() : 0;
    slide_window(task.scratch + link->window_offset, link->y.line_bytes, held->window[i],
                 b.needed.window[i]);
    const line_range missing = missing_lines(b.needed.output[i], held->output[i]);
    if (count_of(missing)) run_link(&b, link, missing, task.scratch + p->scratch_offset);
    if (link->whole && link->y.window) publish(&b, link, own_lines(p, link, band));
    if (task.stage_seconds) task.stage_seconds[i] += qf_seconds() - started;
  }
  *held = b.needed;
  return QF_OK;
}
