// Where the page's data comes from: kvdemo/server/page/page_settings.py

interface Settings {
  /** For each example, the name of its recording by model. */
  recordings: Record<string, string>[];
  /** The page is static files, so it has recordings but no model. */
  static?: boolean;
}
