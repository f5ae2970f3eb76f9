// The data that the page shares with the server. docs/reference.md describes requests and reports.

declare const Plotly: {
  react(element: HTMLElement, data: object[], layout: object, config: object): void;
  purge(element: HTMLElement): void;
  toImage(figure: object, options: object): Promise<string>;
};

type Figure = { data: any[]; layout: any };
/** The first index, and the one after the last. */
type Span = [number, number];
type Box = { width: number; height: number };

// Settings: kvdemo/server/page/page_settings.py

interface NumberRule {
  low: number | null;
  high: number | null;
}
interface StrategyOption extends NumberRule {
  name: string;
  type: "int" | "float" | "bool" | "str" | "budgets";
  default: any;
  help?: string;
  choices?: any[] | null;
}
interface Strategy {
  name: string;
  title: string;
  group: string;
  paper: string;
  summary: string;
  evicts: boolean;
  /** The options that, if given, decide what stays in place of the ratio. */
  amountOptions: string[];
  options: StrategyOption[];
}
type NumberField = "max_new_tokens" | "temperature" | "top_p" | "seed";
interface Settings {
  models: { name: string; title: string }[];
  /** The usual one comes first. */
  precisions: string[];
  metered: boolean;
  /** Whether it is the static site, which has no server. */
  static?: boolean;
  home: string | null;
  examples: (Form & { title: string; note: string; own_model: boolean })[];
  numbers: Record<NumberField, NumberRule & { default: number }>;
  /** Each is a list of kinds of layer, which only the server reads. */
  shapes: Record<string, object[]>;
  scaleLimits: Record<"tokens" | "newTokens" | "batch", NumberRule>;
  maxPercent: number;
  maxCharacters: number;
  maxFileBytes: number;
  strategies: Record<string, Strategy>;
  format: number;
  decades: number;
}

// Requests, and the draft from which the page makes them

interface LaneSpec {
  strategy: string;
  ratio: number | null;
  budget: number | null;
  options: Record<string, any>;
  pinned: boolean;
  /** In place of `ratio` or `budget`. Older requests lack it. */
  size?: number | null;
}
/** A request, and where it puts the slider. kvdemo/schema/slider.py describes the fields. */
interface Form {
  request: RunRequest;
  slider: { start: number | null; end: number | null; by_size: boolean; apart: number[] };
}
type RatioChange = { step: number; ratio: number };
interface SharedFields {
  model: string;
  /** Null for the server's usual one. Older drafts lack it. */
  dtype?: string | null;
  /** Null for the chat template's own. */
  system: string | null;
  context: string;
  question: string;
  answer_prefix: string;
  image: string | null;
  lanes: LaneSpec[];
  question_visible: boolean;
  thinking: boolean;
  ignore_eos: boolean;
  drift: boolean;
  context_ids: number[] | null;
  question_ids: number[] | null;
  forced_ids: number[] | null;
  ratio_changes: RatioChange[];
}
interface RunRequest extends SharedFields, Record<NumberField, number> {
  format: number;
  expected: string | string[] | null;
}
/** Numbers are held as they were typed, so that a wrong one is shown, kept and refused. */
interface Draft extends SharedFields, Record<NumberField, string> {
  /** One accepted answer on each line. */
  expected: string;
  /** The slider: the share removed, of the entries or, with `bySize`, of the memory. */
  percent: number;
  /** Whether the slider gives its lanes a size. It then shows 100 − `percent`. */
  bySize: boolean;
  /** What the slider's box holds, while that is no ratio. */
  wrongPercent: string | null;
  /** Fields that still hold an example's values, and go when its text does. */
  borrowed: (keyof Draft)[];
  /** Further questions about the same context. They are no part of the request. */
  followUps: FollowUp[];
}
type FollowUp = { question: string; expected: string };
interface StudyDraft {
  options: Record<string, string>;
  file: { name: string; examples: object[] } | null;
}
interface ScaleDraft {
  shape: string;
  uploaded: Record<string, object[]>;
  tokens: string;
  newTokens: string;
  batch: string;
  /** Gigabytes, or empty. */
  memory: string;
}
type Fits = { tokens: number | null; users: number | null };
/** One lane in the calculator: kvdemo/calculator/deployment.py. With a `refusal`, it has only its title. */
interface ScaleFigures {
  title: string;
  refusal?: string;
  held_bytes: number;
  full_held_bytes: number;
  lane_bytes: number;
  full_bytes: number;
  breakdown: { name: string; lane_bytes: number; full_bytes: number }[];
  lane_fits?: Fits;
}

// Messages: kvdemo/viz/page_messages.py and kvdemo/server/tasks. Arrays are base64.

/** Each layer's own sliding window, or null. It may be empty where no layer has one. */
type Windows = (number | null)[];
interface PromptMessage extends Form {
  type: "prompt";
  /** Of the lanes, by column. */
  names: string[];
  /** The KV heads of each of the model's layers: 0 for one without attention. */
  layer_heads: number[];
  windows: Windows;
  context_ids: number[];
  question_ids: number[];
  pieces: string[];
  /** Where a token on its own reads differently from its piece. */
  labels: Record<number, string>;
  /** `grid` has its tokens' rows and columns, or null if they form none. In older reports, which lack it, it is square. */
  picture: { uri: string; positions: number[]; grid?: [number, number] | null } | null;
}
type Prompt = PromptMessage & { layers: import("./runs/layers.js").Layers };
/** An entry stays at a percent when its rank is below its head's count there. */
type PackedPreview = { rank: string; counts: string; sizes?: number[]; mean_bits?: (number | null)[] };
/** kvdemo/schema/events.py describes it. `own` has half a byte for each entry. */
interface EntryBits {
  keys: number;
  values: number;
  unrounded_keys: number | null;
  unrounded_values: number | null;
  own: string | null;
}
type BudgetSearch = { tokens: number[]; cumulative: number[][]; thresholds: number[] | null };
interface LaneStart {
  spec: LaneSpec;
  /** Its options, and its amount if that is not the slider's. */
  about: string;
  movable: boolean;
  /** How its entries are quantised, if they are. */
  bits: string;
  size: number | null;
  kept: string;
  preview: PackedPreview | null;
  /** Null too where the layers' windows reach unequally far: each reach then has a search of its own. */
  plot: BudgetSearch | null;
  /** If it removes nothing: a byte for each layer and position. */
  error: string | null;
  /** If it rounds. Older reports lack these two. */
  entry_bits?: EntryBits | null;
  full_text_bytes?: number | null;
}
/** The fields from `labels` on are a report's `view`, of which older reports lack some. kvdemo/schema/events.py describes them. */
interface TokenMessage {
  lane: number;
  text: string;
  logprob: number;
  kl: number | null;
  lost: number | null;
  departs: boolean;
  labels: string;
  flips: string;
  attention: string | null;
  peak: string | null;
  missed: string | null;
  held: number | null;
  shares: number | null;
  /** The text's part of `held`. */
  text_bytes?: number | null;
  /** In place of the lane's `entry_bits`, from this token on. */
  new_bits?: EntryBits | null;
}
interface LaneResult {
  token_ids: number[];
  text: string;
  pieces?: string[];
  logprobs: number[];
  kl?: number[] | null;
  attention_lost?: number[] | null;
  first_divergence?: number | null;
  held_bytes?: number | null;
  finish?: string;
  details?: Record<string, any>;
}
interface Results {
  timing: Record<string, any>;
  lanes: LaneResult[];
  context_bytes?: number;
  full_cache_bytes?: number;
  windows?: Windows;
  /** The answer that the server found in the text, if the verdict goes by it. */
  suggested?: string | null;
}
type Outcome = "kept" | "lost" | "unsure" | "reference";
type Place = { start: number; stop: number; text: string };
type Serving = { engine: string | null; flags: string | null; text: string };
interface Verdict {
  headline: string;
  note: string;
  basis: "expected" | "suggested" | "full cache" | "none";
  answers: string[];
  caveat: string | null;
  lanes: { name: string; outcome: Outcome; held_share?: number | null; serving?: Serving | null; said: Place | null }[];
  best: number | null;
  place: Place | null;
}
/** The count over several questions: kvdemo/verdicts/tally.py */
interface Tally {
  text: string;
  lanes: { name: string; kept: number[]; lost: number[]; unsure: number[]; text: string }[];
  best: number | null;
  not_counted: (string | null)[];
}
/** A follow-up question could not use the first one's caches. */
type RecompressedMessage = { type: "recompressed"; text: string };
interface StartMessage {
  type: "start";
  /** Of its attention on the server. */
  id: string | null;
  end: number;
  /** Where the slider stands for it. */
  ratio: number | null;
  bySize: boolean;
  /** Where each of its lanes stands on the page. */
  columns: number[];
  lanes: LaneStart[];
}
type FinishedMessage = {
  type: "finished";
  results: Results;
  ratio_changes: RatioChange[];
  verdict: Verdict;
  precision: string;
};
type RunMessage = StartMessage | { type: "step"; ratio: number | null; tokens: TokenMessage[] } | FinishedMessage;
type ComparisonMessage =
  | RunMessage
  | PromptMessage
  | { type: "slider_ratios"; ratios: number[]; note: string }
  | { type: "slider_run"; messages: RunMessage[] };
/** All of a page's runs: kvdemo/viz/opening.py */
interface Page {
  questions: (FollowUp & { messages: ComparisonMessage[] })[];
  tallies: { ratio: number | null; tally: Tally | null }[];
}

interface SweepPoint {
  name: string;
  /** Points with the same one make a line. */
  line: string;
  lane: LaneSpec;
  text: string;
  outcome: Outcome;
  achieved_ratio: number;
  drift: number;
  perplexity: number;
  size: number;
  held_bytes: number;
  held_share: number;
}
interface SweepMessage {
  answer: string;
  full: SweepPoint;
  points: SweepPoint[];
  fraction: number;
  best: number | null;
  recommendation: string | null;
}
type Norms = Record<string, number[]>;
interface ThoughtMessage {
  step: number;
  norms: Norms;
  probabilities: Record<string, number>;
  choosing: number;
  reporting: number;
  verdict: string;
}

// The store

type StudyKind = "sweep" | "think";
/** A study's messages so far, with the inputs that it was given. */
type StudyResult<Message> = {
  draft: Draft;
  study: StudyDraft;
  messages: Message[];
  complete: boolean;
  suggested?: string | null;
};
type StatusName = StudyKind | "run" | "ask" | "input" | "count" | "link" | "code" | "share" | "scale";
type Status = { text: string; state: "idle" | "busy" | "done" | "error" };
/** What the maps show. Null means all. */
type MapView = { layer: number | null; head: number | null; positions: Span | null; steps: Span | null; mean: boolean };
/** What the maps of every lane share. They span that many `positions`. */
type Frame = { view: MapView; positions: number; place: Place | null; settings: Settings };
type Comparison = import("./runs/comparison.js").Comparison;
type Column = import("./runs/comparison.js").Column;
type Run = import("./runs/run.js").Run;
type Lane = import("./runs/run.js").Lane;
type Mask = import("./runs/masks.js").Mask;
type Store = import("./state/store.js").Store;
type Api = import("./api/client.js").Api;
type Editing = import("./actions/editing.js").Editing;
type Comparing = import("./actions/comparing.js").Comparing;
type Asking = import("./actions/asking.js").Asking;
type Studying = import("./actions/studying.js").Studying;
type Actions = {
  editing: Editing;
  comparing: Comparing;
  asking: Asking;
  studying: Studying;
  opening: import("./actions/opening.js").Opening;
};
interface State {
  draft: Draft;
  study: StudyDraft;
  scale: ScaleDraft;
  /** Drafts that an example, a file or a link replaced, oldest first. */
  replaced: { draft: Draft; comparison?: Comparison | null }[];
  /** The last link that was opened, so that a reload in the Hub's frame does not open it over later edits. */
  link: string;
  tab: string;
  /** Of the form's own question. It holds those of the follow-ups. */
  comparison: Comparison | null;
  /** What the follow-up box holds. */
  typedFollowUp: FollowUp;
  /** Whose answers the board shows, if it has any. Otherwise it shows the first question's. */
  shownFollowUp: FollowUp | null;
  beingAsked: FollowUp | null;
  /** Follow-ups that are to be asked next. */
  waiting: FollowUp[];
  /** Counts changes to the comparison, which grows in place as its messages arrive. */
  revision: number;
  /** Whether more of the comparison is on its way. */
  receiving: boolean;
  sweep: StudyResult<SweepMessage> | null;
  think: StudyResult<ThoughtMessage> | null;
  view: MapView;
  /** The word that the visitor has pointed at, by its lane's column and its token. */
  focus: { column: number; step: number } | null;
  /** The position in the text that the pointer is on. */
  pointed: number | null;
  /** The chosen model, once its chat template is known to have a switch for thinking. */
  thinker: string | null;
  enlarged: number | null;
  /** Counts the arrivals of a layer's attention. */
  slices: number;
  /** The slider has moved, and has not been let go. */
  dragging: boolean;
  status: Partial<Record<StatusName, Status>>;
}
